"""Translations of fastnn nets into other libraries, with the same weights."""
