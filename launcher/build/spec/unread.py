"""The files that say what to install and that launcher does not read, each with a way to do so."""

UNREAD = {
    "conda-lock.yml": "conda-lock render --kind env --platform linux-64, and --env with its file",
    "pdm.lock": "pdm export --format pylock --output pylock.toml",
    "Pipfile.lock": "pipenv requirements --hash > requirements.txt",
    "Pipfile": "pipenv lock && pipenv requirements --hash > requirements.txt",
    "requirements.lock": "cp requirements.lock requirements.txt",
}
