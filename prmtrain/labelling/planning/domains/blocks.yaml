format_version: 1
actions:
  pick-up: Pick up {0} from the table.
  unstack: Unstack {0} from {1}.
  put-down: Put down {0} on the table.
  stack: Stack {0} on {1}.
predicates:
  on: "{0} is on {1}"
  ontable: "{0} is on the table"
  clear: "{0} is clear"
  holding: the hand holds {0}
  handempty: the hand is empty
