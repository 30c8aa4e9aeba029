"""Moves weights, without loss, between a hybrid and the architectures that Transformers ships."""

from cqsa_conversion.stock.exporting import export
from cqsa_conversion.stock.importing import IMPORTABLE_TYPES, import_stock

__all__ = ["IMPORTABLE_TYPES", "export", "import_stock"]
