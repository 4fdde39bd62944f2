format_version: 1
actions:
  cross-stone: Cross the stone bridge from {0} to {1}.
  cross-rope: Cross the rope bridge from {0} to {1}.
  gather: Gather {0} on {1}.
predicates:
  stone: a stone bridge leads from {0} to {1}
  rope: a rope bridge leads from {0} to {1}
  walker-on: the walker is on {0}
  gem-on: "{0} lies on {1}"
  gathered: "{0} is gathered"
