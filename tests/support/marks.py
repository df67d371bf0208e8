"""Marks that several files of tests share."""

import os

import pytest

on_request = pytest.mark.skipif(not os.environ.get("ALL_FAMILIES"), reason="set ALL_FAMILIES=1")
