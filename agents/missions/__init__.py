"""Missions, written from one agent's point of view: measure, agree, fit and move."""
