"""What is made of a model's scores and of the text. `base.py` has the interface."""
