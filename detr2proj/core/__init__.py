"""The network and its losses, in plain PyTorch: nothing here imports Detectron2 or reads a config."""
