import { CodeCell } from '@jupyterlab/cells';
import { IOutput } from '@jupyterlab/nbformat';
import { NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

import { ReplayMessage } from './schema';

const OUTPUTS = ['stream', 'display_data', 'execute_result', 'error'];

interface Content {
  transient?: { display_id?: string };
  wait?: boolean;
  comm_id?: string;
  data?: { method?: string; state?: { msg_id?: string } };
  metadata?: object;
}

/** Does for a cell what JupyterLab would, had this page sent the cell's request. */
class AdoptedCell {
  private readonly displays = new Map<string, number[]>();
  private readonly future: unknown;
  private clearPending = false;
  /** Output widgets that are catching the cell's output, to show it themselves. */
  caughtBy = new Set<string>();

  constructor(private readonly cell: CodeCell) {
    this.future = cell.outputArea.future;
    cell.model.trusted = true; // it comes from the kernel, like that of a cell just run
    cell.model.outputs.clear();
  }

  /** Whether the cell has been deleted, or run again. */
  get isLost(): boolean {
    return this.cell.isDisposed || this.cell.outputArea.future !== this.future;
  }

  apply(kind: string, content: Content): void {
    const { outputs } = this.cell.model;
    if (kind === 'comm_msg') {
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

/** Puts back the output of tasks that were submitted before this page was loaded, and keeps it coming. */
export class Replayer {
  private readonly adopted = new Map<string, AdoptedCell>();

  constructor(private readonly panel: NotebookPanel) {}

  clear(): void {
    this.adopted.clear();
  }

  restore(replay: ReplayMessage): void {
    const cell = this.panel.content.widgets.find(each => each.model.id === replay.cell);
    if (!(cell instanceof CodeCell) || this.wasSavedSince(replay.endedAt)) {
      return;
    }
    if (cell.outputArea.future && !cell.outputArea.future.isDisposed) {
      return; // this page ran it, and JupyterLab is listening
    }
    const adopted = new AdoptedCell(cell);
    cell.model.executionCount = replay.count;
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

  /** Then the file has the task's output, or the user has removed it on purpose. */
  private wasSavedSince(time: number | null): boolean {
    const saved = this.panel.context.contentsModel?.last_modified;
    return time !== null && saved !== undefined && Date.parse(saved) / 1000 > time;
  }
}
