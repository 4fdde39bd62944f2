"""The formats of rows. Each is a subclass of `base.Format`, in any file of this folder, and registers itself."""
