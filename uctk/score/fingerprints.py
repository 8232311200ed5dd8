from uctk.core.pictures import mask_hash as mask_hash  # TEMPORARY
