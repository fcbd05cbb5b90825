"""The labeller on frozen features, beside other few-shot labellers."""
