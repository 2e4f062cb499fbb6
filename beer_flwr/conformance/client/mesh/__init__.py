"""The profiles of the mesh. The runner plays the relay's log, the leader, a parent and children."""
