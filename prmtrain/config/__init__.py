"""Settings: the schemas of recipes (`recipe.py`) and of `prm.json` (`spec.py`), and how they are read (`load.py`).

Nothing here imports torch, so a mistake in a recipe is reported at once.
"""
