"""Test servers for the current directory: `python -m tests.filesystem.file_servers ftp|sftp PORT`."""

import os
import socket
import sys
from contextlib import suppress

import paramiko

USER, PASSWORD = "ann", "planted-password"


def serve_ftp(port):
    # Imported here to save start-up time in the SFTP server and in the tests that import the credentials.
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    FTPHandler.authorizer = DummyAuthorizer()
    FTPHandler.authorizer.add_user(USER, PASSWORD, ".", perm="elradfmwMT")
    FTPHandler.tcp_no_delay = True
    FTPServer(("127.0.0.1", port), FTPHandler).serve_forever()


class PasswordServer(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if (username, password) == (USER, PASSWORD) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


def make_sftp_method(function):
    """Return an SFTP method that calls `function` on a relative path, and converts None or OSError to a status code."""

    def handle_request(self, path, *arguments):
        try:
            result = function(f"./{path}", *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return handle_request


def get_attributes(path):
    return paramiko.SFTPAttributes.from_stat(os.stat(path), os.path.basename(path))


def open_handle(path, flags, _):
    handle = paramiko.SFTPHandle(flags)
    handle.readfile = handle.writefile = os.fdopen(os.open(path, flags), "wb" if flags & os.O_WRONLY else "rb")
    handle.stat = lambda: paramiko.SFTPAttributes.from_stat(os.fstat(handle.readfile.fileno()))
    return handle


class LocalSFTPInterface(paramiko.SFTPServerInterface):
    """An SFTP interface to the local file system. As in OpenSSH, `rename` fails if the target exists."""

    stat = lstat = make_sftp_method(get_attributes)
    open = make_sftp_method(open_handle)
    list_folder = make_sftp_method(lambda path: [get_attributes(f"{path}/{name}") for name in os.listdir(path)])
    remove = make_sftp_method(os.remove)
    mkdir = make_sftp_method(lambda path, _: os.mkdir(path))
    rmdir = make_sftp_method(os.rmdir)
    rename = make_sftp_method(lambda path, target: os.link(path, f"./{target}") or os.remove(path))
    posix_rename = make_sftp_method(lambda path, target: os.replace(path, f"./{target}"))


def serve_sftp(port):
    host_key = paramiko.ECDSAKey.generate()
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            connection = listener.accept()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport = paramiko.Transport(connection)
            transport.add_server_key(host_key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, LocalSFTPInterface)
            with suppress(paramiko.SSHException, EOFError, OSError):
                transport.start_server(server=PasswordServer())


if __name__ == "__main__":
    {"ftp": serve_ftp, "sftp": serve_sftp}[sys.argv[1]](int(sys.argv[2]))
