"""Stands between a client and the tests' S3 server, to count requests and to spoil them."""

import http.client
import os
import socket
import struct
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@dataclass
class Exchange:
    method: str
    path: str
    headers: dict
    sent: bytes
    forward: object
    received: int = 0


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()


class Proxy:
    """`meddle(exchange)` may give `(status, headers, body)` in place of `exchange.forward()`.

    It may also give "close" or "reset", to end the connection without an answer.
    """

    def __init__(self, upstream):
        self.log, self.meddle = [], lambda exchange: None
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def handle_one(self):
                sent = self.rfile.read(int(self.headers.get("content-length", 0)))
                headers = {name.lower(): value for name, value in self.headers.items()}

                def forward(query=""):
                    connection = http.client.HTTPConnection(upstream.removeprefix("http://"))
                    connection.request(self.command, self.path + query, exchange.sent, headers)
                    with connection.getresponse() as response:
                        found = {name.lower(): value for name, value in response.getheaders()}
                        answer = response.status, found, response.read()
                    connection.close()
                    return answer

                exchange = Exchange(self.command, unquote(self.path), headers, sent, forward)
                proxy.log.append(exchange)
                answer = proxy.meddle(exchange) or forward()
                if answer == "reset":
                    abruptly = struct.pack("ii", 1, 0)
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, abruptly)
                    os.close(self.connection.detach())
                if isinstance(answer, str):
                    return
                status, answered, body = answer
                exchange.received = len(body)
                self.send_response(status)
                for name, value in ({"content-length": len(body)} | answered).items():
                    if name not in ("connection", "transfer-encoding", "date", "server"):
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = handle_one

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):  # a client that hung up
                pass

        self._server = Server(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def seen(self, method, part=""):
        return [each for each in self.log if each.method == method and part in each.path]

    def moved(self):
        return sum(len(each.sent) + each.received for each in self.log)
