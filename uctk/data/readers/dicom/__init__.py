"""DICOM images, cine loops and volumes. pydicom reads the headers, and imagecodecs the frames."""
