"""What the routers of one application share. They all run on the head node.

They use files, locks and shared memory, so that none depends on another's life.
"""
