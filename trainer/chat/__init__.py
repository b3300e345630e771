"""Turns conversations into examples, under a chat template.

An example is the prompt that the model will get in use, followed by all that it must write, up to and including the
token that ends its turn. The loss counts that second part and nothing else.
"""
