"""NIfTI, MetaImage and NRRD. Each format has a module whose `open_file` gives a VolumeFile."""
