format_version: 1
actions:
  drive: Drive from {0} to {1}.
  load: Load {0} in {1}.
  unload: Unload {0} in {1}.
predicates:
  road: a road leads from {0} to {1}
  van-in: the van is in {0}
  van-empty: the van is empty
  parcel-in: "{0} is in {1}"
  loaded: "{0} is in the van"
