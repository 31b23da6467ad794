# A .safetensors, .npz or .pt file. Needs data.path=.
source: tensors
