"""The steps that turn a trace of the dialect into plain block IR."""
