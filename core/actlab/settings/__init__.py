"""What a run is made of: its settings, and the tables of activations and initialisations.

The dashboard's pages import these modules, so none of them may import torch when it is loaded.
"""
