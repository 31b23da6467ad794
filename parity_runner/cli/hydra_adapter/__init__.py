"""All the code that imports Hydra or OmegaConf."""
