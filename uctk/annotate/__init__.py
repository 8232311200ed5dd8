"""The stepwise labelling loop: a model proposes, people correct, and the model learns from them."""
