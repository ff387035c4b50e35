"""Joins capture to views: profile, bench, Schedule and the public Run."""
