"""`prmtrain inspect`: a dry run of the data path, and checks of the data."""
