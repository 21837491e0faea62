"""A web server for one model, with LibreTranslate's API. It needs the extra `serve`.

Enter at `serve` in `server.py`. Read `api.py` first, for the routes. They read a request within the limits
(`requests.py`), choose its languages (`directions.py`), and wait for the thread that translates (`batcher.py`).
"""
