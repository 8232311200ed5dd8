"""The benchmark, the demo, the installation check and the contact sheet."""
