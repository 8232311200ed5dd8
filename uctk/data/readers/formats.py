"""The extensions and first bytes that make a file an input."""

from uctk.data.readers.scan import Format

VOLUME_FORMATS: tuple[Format, ...] = ("nifti", "metaimage", "nrrd")
"""Each has a module of its name in volumes/. Such a file may also hold a picture or a clip."""

_SUFFIXES: dict[Format, str] = {
    "image": ".png .apng .jpg .jpeg .jpe .jfif .bmp .dib .tif .tiff .gif .webp .jp2 .j2k .pgm .ppm .pbm .pnm",
    "video": (
        ".mp4 .m4v .mov .qt .3gp .avi .wmv .asf .mkv .webm .mpg .mpeg .mpe .m1v .m2v .vob .mts .m2ts "
        ".flv .f4v .ogv .mxf .dv .y4m .h264 .h265 .hevc .mjpeg .mjpg"
    ),
    "dicom": ".dcm .dicom .ima",
    "nifti": ".nii .nii.gz",
    "metaimage": ".mha .mhd",
    "nrrd": ".nrrd .nhdr",
}
SAVE_AS_PNG = "Save it as PNG"
_UNSUPPORTED = {
    SAVE_AS_PNG: ".heic .heif .avif .jxl .jls .psd .tga .pcx .exr .dng",
    "Save it as NIfTI, MHA or NRRD, as 3D Slicer can": ".hdr .img.gz .mnc .mgh .mgz .vti .gipl .gipl.gz",
    "Export it from the scanner as DICOM": ".vol .4dv .mvl .tvd",
    "Unpack it first": ".dcm.gz .mha.gz .nrrd.gz",
}
REMEDIES = {suffix: remedy for remedy, suffixes in _UNSUPPORTED.items() for suffix in suffixes.split()}
"""For what looks like a scan and is not read. Such a file gets an error row."""

FORMAT_OF_SUFFIX: dict[str, Format] = {
    **{suffix: file_format for file_format, suffixes in _SUFFIXES.items() for suffix in suffixes.split()},
    **dict.fromkeys(REMEDIES, "unsupported"),
}

SIGNATURES: tuple[tuple[Format, bytes], ...] = (
    ("dicom", rb"(.{128})?DICM"),  # First, because its preamble may be a TIFF header.
    # With no preamble: a tag of group 2 or 8 in either byte order, and soon a UID of the standard.
    ("dicom", rb"([\x02\x08]\x00[\x00-\x16]\x00|\x00\x08\x00[\x00-\x16]).*1\.2\.840\.10008\."),
    ("image", rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*|RIFF....WEBP|BM....\x00{4}|....jP  "),
    ("unsupported", rb"....ftyp(heic|heix|mif1|avif)"),
    ("video", rb"....ftyp(?!M4[ABP])|RIFF....AVI |\x1a\x45\xdf\xa3|\x00\x00\x01[\xb3\xba]|FLV\x01"),
    (
        "video",
        rb"(\x47[\x00-\x1f\x40-\x5f].[\x10-\x3f].{184}){5}",
    ),  # An MPEG transport stream. TypeScript has its .ts too.
    ("nrrd", rb"NRRD000\d"),
    ("nifti", rb".{344}n\+1\x00"),
)
