; A van with room for one parcel makes deliveries along two-way roads. Every move can be undone.
(define (domain courier)
  (:requirements :strips :typing)
  (:types town parcel)
  (:predicates (road ?from ?to - town) (van-in ?town - town) (van-empty)
               (parcel-in ?parcel - parcel ?town - town) (loaded ?parcel - parcel))

  (:action drive
    :parameters (?from ?to - town)
    :precondition (and (van-in ?from) (road ?from ?to))
    :effect (and (van-in ?to) (not (van-in ?from))))

  (:action load
    :parameters (?parcel - parcel ?town - town)
    :precondition (and (van-in ?town) (van-empty) (parcel-in ?parcel ?town))
    :effect (and (loaded ?parcel) (not (van-empty)) (not (parcel-in ?parcel ?town))))

  (:action unload
    :parameters (?parcel - parcel ?town - town)
    :precondition (and (van-in ?town) (loaded ?parcel))
    :effect (and (parcel-in ?parcel ?town) (van-empty) (not (loaded ?parcel)))))
