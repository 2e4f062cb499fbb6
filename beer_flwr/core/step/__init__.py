"""The training step. Relays, Flower and the vector engine only carry its deltas.

settings.py   from what a user asks for to the numbers that every node works with
state.py      what a node publishes, and the copies that others keep of it
stages.py     what happens to a gradient before it is shared
guard.py      how a node clips its own gradient
links.py      BEER on a graph
closing.py    how a graph's nodes end with one model
mesh.py       BEER on the complete graph, for a member
aggregation.py  the sum of the members' deltas, and its second compression
"""
