# A timm model, by hub name or local folder. Needs model.name= and the timm extra.
source: timm
