"""The code of one robot: estimators, missions, messaging and the agent process."""
