"""Dates and times: fields, formats, periods, offsets and resampling."""
