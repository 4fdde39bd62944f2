; A walker gathers gems from islands. A rope bridge falls once it is crossed, so there are dead ends.
(define (domain bridges)
  (:requirements :strips :typing)
  (:types island gem)
  (:predicates (stone ?from ?to - island) (rope ?from ?to - island) (walker-on ?island - island)
               (gem-on ?gem - gem ?island - island) (gathered ?gem - gem))

  (:action cross-stone
    :parameters (?from ?to - island)
    :precondition (and (walker-on ?from) (stone ?from ?to))
    :effect (and (walker-on ?to) (not (walker-on ?from))))

  (:action cross-rope
    :parameters (?from ?to - island)
    :precondition (and (walker-on ?from) (rope ?from ?to))
    :effect (and (walker-on ?to) (not (walker-on ?from)) (not (rope ?from ?to)) (not (rope ?to ?from))))

  (:action gather
    :parameters (?gem - gem ?island - island)
    :precondition (and (walker-on ?island) (gem-on ?gem ?island))
    :effect (and (gathered ?gem) (not (gem-on ?gem ?island)))))
