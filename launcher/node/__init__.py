"""What runs on a compute node, on the artifact's own Python: 3.8 or newer, standard library only.

It travels as a zip file under another name, so its modules import each other relatively.
"""
