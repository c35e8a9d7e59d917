"""A stand-in for the part of torchrun that the supervisor configures."""

LocalElasticAgent = object
