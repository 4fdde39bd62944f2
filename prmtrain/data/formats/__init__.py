"""The formats of rows. A format is a subclass of `base.Format`, and is found in any file of this folder."""
