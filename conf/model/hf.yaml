# A Hugging Face model, by hub name or local folder. Needs model.name= and the hf extra.
source: hf
