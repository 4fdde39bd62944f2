; One hand builds towers on a table of any size. Every move can be undone.
(define (domain blocks)
  (:requirements :strips)
  (:predicates (on ?upper ?lower) (ontable ?block) (clear ?block) (holding ?block) (handempty))

  (:action pick-up
    :parameters (?block)
    :precondition (and (handempty) (ontable ?block) (clear ?block))
    :effect (and (holding ?block) (not (handempty)) (not (ontable ?block)) (not (clear ?block))))

  (:action unstack
    :parameters (?block ?lower)
    :precondition (and (handempty) (on ?block ?lower) (clear ?block))
    :effect (and (holding ?block) (clear ?lower) (not (handempty)) (not (on ?block ?lower)) (not (clear ?block))))

  (:action put-down
    :parameters (?block)
    :precondition (holding ?block)
    :effect (and (handempty) (ontable ?block) (clear ?block) (not (holding ?block))))

  (:action stack
    :parameters (?block ?lower)
    :precondition (and (holding ?block) (clear ?lower))
    :effect (and (handempty) (on ?block ?lower) (clear ?block) (not (holding ?block)) (not (clear ?lower)))))
