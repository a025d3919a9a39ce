from agents.notices import notice as notice
