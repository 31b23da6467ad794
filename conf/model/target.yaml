# Any constructor. Needs model._target_=, its dotted path, and takes model.args.
source: target
