/** One connection to a host, whatever carries it. */
export interface Connection {
  send(frame: string): void;
  /** Ends the connection. `closed` says when that is done. */
  close(): void;
  /** Settles when the connection has ended. It rejects if there is a reason to tell. */
  readonly closed: Promise<void>;
}

/** Opens a connection that gives its frames to `receive`. A `retryable` error is tried again. */
export type Dial = (receive: (frame: string) => void, signal: AbortSignal) => Promise<Connection>;
