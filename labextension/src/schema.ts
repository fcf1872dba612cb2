/** The messages between page and kernel. gpucells/jupyter/lab/schema.py is the other half. */

export const VERSION = 1;
export const TARGET = 'gpucells';
export const REQUEST_PREFIX = 'gpucells-';

export type State = 'queued' | 'running' | 'stopping' | 'done' | 'failed' | 'cancelled' | 'skipped';

/** Times are seconds since the epoch by the kernel's clock. A figure that is not known is null. */
export interface Run {
  number: number;
  name: string;
  cell: string | null;
  /** False once its cell has been run again. */
  current: boolean;
  state: State;
  device: string;
  waitingFor: string | null;
  hint: string | null;
  error: string | null;
  attempts: number;
  progress: [done: number, total: number | null] | null;
  startedAt: number | null;
  endedAt: number | null;
  bytes: number | null;
  peakBytes: number | null;
}

export const PARTS = ['tasks', 'variables', 'cache', 'other', 'reserved'] as const;

export interface Device {
  label: string;
  name: string | null;
  uuid: string | null;
  /** The UUID of a slice's GPU. */
  parent: string | null;
  profile: string | null;
  partitioned: boolean;
  /** Why no task can run on it. */
  unreachable: string | null;
  utilization: number | null;
  totalBytes: number | null;
  usedBytes: number | null;
  parts: Record<(typeof PARTS)[number], number | null>;
}

/** A plain cell that could be told not to wait. */
export interface Waiting {
  number: number;
  cell: string;
  risks: string[];
}

export interface StateMessage {
  type: 'state';
  at: number;
  /** Otherwise `runs` holds only those that have changed. */
  full: boolean;
  runs: Run[];
  gone: number[];
  omitted: number;
  devices: Device[];
  waiting?: Waiting[];
}

export interface ReplayMessage {
  type: 'replay';
  page: string;
  request: string;
  cell: string;
  count: number;
  /** Of a cell that has submitted no task. */
  source?: string | null;
  /** False while the kernel is busy with the cell itself. */
  answered?: boolean;
  endedAt: number | null;
  /** Whether its oldest output is missing. */
  dropped?: boolean;
  caughtBy: string[];
  messages: [kind: string, content: object][];
}

export interface WidgetsMessage {
  type: 'widgets';
  page: string;
  states: Record<string, { state: object; buffers?: { path: (string | number)[]; data: string }[] }>;
}

export interface RefusedMessage {
  type: 'refused';
  page: string;
  message: string;
}

export type Message = { version: number } & (StateMessage | ReplayMessage | WidgetsMessage | RefusedMessage);

export type Request =
  | { type: 'hello'; cell?: string } // with a cell, only for its replay
  | { type: 'watch' | 'leave' | 'cancelAll' }
  | { type: 'cancel'; run: number }
  | { type: 'runNow'; number: number };

export function isFinished(run: Run): boolean {
  return run.state !== 'queued' && run.state !== 'running' && run.state !== 'stopping';
}
