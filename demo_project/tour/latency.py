import time

from django.db import connection


def slow_database(get_response):
    """Delay a request's queries by its ``Query-Delay`` header, as a busy database would.

    SQLite would otherwise answer the first of a crowd before the second had arrived.
    """

    def middleware(request):
        def delayed(execute, *args):
            time.sleep(float(request.headers.get("Query-Delay", 0)))
            return execute(*args)

        with connection.execute_wrapper(delayed):
            return get_response(request)

    return middleware
