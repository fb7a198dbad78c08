/** Starts `tenure serve --stdio` as a child process. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { open, unlink } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { Dial } from "../connection.js";
import { DependencyUnavailable, type ErrorObject, InvalidArgument, rebuild } from "../errors.js";
import { newId } from "../ids.js";
import { parse, stringify } from "../json.js";
import { readLines } from "./lines.js";

export interface SidecarOptions {
  /** The program, with any first arguments, such as `[".venv/bin/tenure"]`. */
  command?: [string, ...string[]];
  /** The folder that the app is named from. */
  cwd?: string;
  /** Tenure's settings, under the names that they have in Python. */
  settings?: Record<string, unknown>;
}

export function dialSidecar(app: string, options: SidecarOptions): Dial {
  const { command: [program, ...first] = ["tenure"], cwd, settings = {} } = options;
  const config = Buffer.from(stringify({ settings }));
  const stopSeconds = Number(settings.shutdown_timeout ?? 30) + 5;

  return async (receive, signal) => {
    // The settings may hold secrets, so they go in a file with no name. If the child cannot start,
    // it writes the reason to the same file.
    const path = join(tmpdir(), `tenure-${newId()}`);
    const note = await open(path, "wx+", 0o600);
    await unlink(path);
    await note.write(config);
    const child = spawn(program, [...first, "serve", "--stdio", "--note=3", "--", app], {
      cwd,
      stdio: ["pipe", "pipe", "inherit", note.fd],
      detached: true, // Ctrl-C is for this process, whose end then ends the child in good order.
    });
    const { stdin, stdout } = child;
    try {
      await once(child, "spawn");
    } catch (error) {
      await note.close();
      throw new InvalidArgument(
        `${program} cannot be run: ${(error as Error).message}.`,
        "Install Tenure's Python package, and give the path of its `tenure` as `command`.",
      );
    }
    if (!stdin || !stdout) throw new TypeError("The child has no pipes.");
    stdin.on("error", () => {}); // Its exit follows.
    readLines(stdout, receive);

    let killer: NodeJS.Timeout | undefined;
    const close = () => {
      stdin.end();
      killer ??= setTimeout(() => child.kill("SIGKILL"), stopSeconds * 1000).unref();
    };
    signal.addEventListener("abort", close);
    if (signal.aborted) close();

    const closed = once(child, "exit").then(async ([status, killedBy]) => {
      clearTimeout(killer);
      signal.removeEventListener("abort", close);
      stdout.destroy();
      const { buffer, bytesRead } = await note.read(Buffer.alloc(65536), 0, 65536, config.length);
      await note.close();
      if (bytesRead) throw rebuild(parse(buffer.toString("utf8", 0, bytesRead)) as ErrorObject);
      throw new DependencyUnavailable(
        `The child process ended with ${killedBy ?? `status ${status}`}.`,
        "Its stderr may say why.",
      );
    });
    return { send: (frame) => stdin.write(`${frame}\n`), close, closed };
  };
}
