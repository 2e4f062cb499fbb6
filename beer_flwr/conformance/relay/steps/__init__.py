"""The steps of the relay cases. Each file's class extends that of the one before.

nodes.py    the subject's process, and the streams of nodes
chunks.py   what nodes send to each other
views.py    what the subject tells them
peer.py     the other relay
admin.py    the admin, and signed plans
log.py      the mesh's log

Only the steps named `expect-...`, and whole passages such as `start`, wait for the subject.
"""
