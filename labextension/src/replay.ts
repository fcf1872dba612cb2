import { CodeCell, ICellModel } from '@jupyterlab/cells';
import { IOutput } from '@jupyterlab/nbformat';
import { NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

import { ReplayMessage, Run } from './schema';
import { emptyStatusLines, hasStatusLine, stopListening } from './statuslines';

const OUTPUTS = ['stream', 'display_data', 'execute_result', 'error'];

interface Content {
  transient?: { display_id?: string };
  wait?: boolean;
  comm_id?: string;
  data?: { method?: string; state?: { msg_id?: string } };
  metadata?: object;
  execution_state?: string;
}

/** Does for a cell what JupyterLab would, had this page sent the cell's request. */
class AdoptedCell {
  private readonly displays = new Map<string, number[]>();
  private readonly future: unknown;
  private clearPending = false;
  /** Output widgets that are catching the cell's output, to show it themselves. */
  caughtBy = new Set<string>();

  constructor(
    private readonly cell: CodeCell,
    private readonly count: number,
    private answered: boolean
  ) {
    this.future = cell.outputArea.future;
    stopListening(cell);
    cell.model.executionCount = answered ? count : null;
    cell.model.executionState = answered ? 'idle' : 'running';
    cell.model.trusted = true; // it comes from the kernel, like that of a cell just run
    cell.model.outputs.clear();
  }

  /** Whether the cell has been deleted, or run again. */
  get isLost(): boolean {
    return this.cell.isDisposed || this.cell.outputArea.future !== this.future;
  }

  /** The kernel is no longer busy with the cell, though its tasks may go on. */
  answer(count: number | null): void {
    if (!this.answered && !this.isLost) {
      this.answered = true;
      this.cell.model.executionCount = count;
      this.cell.model.executionState = 'idle';
    }
  }

  apply(kind: string, content: Content): void {
    const { outputs } = this.cell.model;
    if (kind === 'status' && content.execution_state === 'idle') {
      this.answer(this.count);
    } else if (kind === 'comm_msg') {
      const catching = content.data?.method === 'update' ? content.data.state?.msg_id : undefined;
      if (catching !== undefined && content.comm_id) {
        this.caughtBy[catching ? 'add' : 'delete'](content.comm_id);
      }
    } else if (this.caughtBy.size > 0) {
      return;
    } else if (kind === 'clear_output') {
      this.clearPending = Boolean(content.wait);
      if (!content.wait) {
        outputs.clear();
      }
    } else if (OUTPUTS.includes(kind)) {
      if (this.clearPending) {
        this.apply('clear_output', {});
      }
      if (outputs.length === 0) {
        this.displays.clear(); // also after the user has cleared the cell
      }
      const { transient, ...saved } = content;
      outputs.add({ ...saved, output_type: kind } as IOutput);
      if (transient?.display_id) {
        const earlier = this.displays.get(transient.display_id) ?? [];
        this.displays.set(transient.display_id, [...earlier, outputs.length - 1]);
      }
    }
  }

  update(displayId: string, { data, metadata }: Content): void {
    const { outputs } = this.cell.model;
    for (const index of this.displays.get(displayId) ?? []) {
      if (index < outputs.length) {
        outputs.set(index, { output_type: 'display_data', data, metadata } as IOutput);
      }
    }
  }
}

/**
 * Puts back a cell's output and keeps it coming, where JupyterLab has lost track: if the cell was run before
 * this page was loaded, or has been moved, or cut and put back.
 */
export class Replayer {
  private readonly adopted = new Map<string, AdoptedCell>();
  /** The ids of cells that had an unfinished task when they were last in the notebook. */
  private readonly unfinished = new Set<string>();
  private readonly asked = new Set<string>();

  constructor(
    private readonly panel: NotebookPanel,
    private readonly ask: (cell: string) => void
  ) {
    panel.model?.cells.changed.connect((_, { newValues }) => {
      const added = [...newValues];
      queueMicrotask(() => added.forEach(cell => this.onAdded(cell))); // once JupyterLab has restored what it can
    });
  }

  clear(): void {
    this.adopted.forEach(adopted => adopted.answer(null));
    this.adopted.clear();
    this.unfinished.clear();
    this.asked.clear();
  }

  noteUnfinished(runs: Run[]): void {
    for (const cell of this.panel.model?.cells ?? []) {
      this.unfinished.delete(cell.id);
    }
    runs.forEach(run => run.current && run.cell && this.unfinished.add(run.cell));
  }

  restore(replay: ReplayMessage): void {
    const cell = this.panel.content.widgets.find(each => each.model.id === replay.cell);
    const asked = this.asked.delete(replay.cell);
    if (!(cell instanceof CodeCell) || !(asked || this.isMissed(cell, replay))) {
      return;
    }
    const { future } = cell.outputArea;
    if (future && !future.isDisposed) {
      // This page ran it. After a move JupyterLab still adds output, but no longer updates displays.
      if (!asked || future.msg.header.msg_id !== replay.request || replay.dropped) {
        return;
      }
    }
    const adopted = new AdoptedCell(cell, replay.count, replay.answered ?? true);
    replay.messages.forEach(([kind, content]) => adopted.apply(kind, content));
    adopted.caughtBy = new Set(replay.caughtBy);
    this.adopted.set(replay.request, adopted);
  }

  hear(message: KernelMessage.IIOPubMessage): void {
    const content = message.content as Content;
    const displayId = content.transient?.display_id;
    const parent = (message.parent_header as Partial<KernelMessage.IHeader>).msg_id;
    for (const [request, adopted] of this.adopted) {
      if (adopted.isLost) {
        this.adopted.delete(request);
        continue;
      }
      if (displayId) {
        adopted.update(displayId, content); // any cell may update a display
      }
      if (request === parent) {
        adopted.apply(message.header.msg_type, content);
      }
    }
  }

  /** Nothing would update a status line that comes with a cell, be it from a file, a copy or an undo. */
  private onAdded(cell: ICellModel): void {
    if (!cell.isDisposed && (hasStatusLine(cell) || this.unfinished.has(cell.id))) {
      emptyStatusLines(cell);
      this.asked.add(cell.id);
      this.ask(cell.id);
    }
  }

  /** The output of a plain cell that has ended is not put below other code than made it. */
  private isMissed(cell: CodeCell, { endedAt, source }: ReplayMessage): boolean {
    const isEdited = endedAt !== null && (source ?? null) !== null && source !== cell.model.sharedModel.getSource();
    return !isEdited && !this.wasSavedSince(endedAt);
  }

  /** Then the file has the task's output, or the user has removed it on purpose. */
  private wasSavedSince(time: number | null): boolean {
    const saved = this.panel.context.contentsModel?.last_modified;
    return time !== null && saved !== undefined && Date.parse(saved) / 1000 > time;
  }
}
