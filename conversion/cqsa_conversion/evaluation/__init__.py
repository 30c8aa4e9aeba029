"""Measures a model beside its teacher."""
