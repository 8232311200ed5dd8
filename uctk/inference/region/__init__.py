"""One pass over the whole image, and the others only where it leaves a doubt."""
