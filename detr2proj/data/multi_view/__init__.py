"""Multi-view 3D data in nuScenes' table format: the reader, the mapper and a scene generator."""
