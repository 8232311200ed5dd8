"""The kinds of network that users bring, behind one interface."""
