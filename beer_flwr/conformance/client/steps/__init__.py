"""The steps that all client profiles share. Each file's class extends that of the one before.

stream.py    the subject's process and its stream
views.py     its place in the fleet
plans.py     signed plans, and a relay's lies about them
parcels.py   what its neighbours send, and a relay's tampering with that
"""
