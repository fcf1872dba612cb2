/** The displays in which the kernel says that something runs or waits. They are true only while it updates them. */

import { CodeCell, ICellModel, isCodeCellModel } from '@jupyterlab/cells';
import { INotebookContent, isCode } from '@jupyterlab/nbformat';
import { NotebookPanel } from '@jupyterlab/notebook';

/** What has not finished, if this is the metadata of a status line. gpucells/jupyter/status_lines.py sets it. */
function subjectOf(metadata: unknown): string | undefined {
  const subject = (metadata as { gpucells?: { unfinished?: unknown } } | undefined)?.gpucells?.unfinished;
  return typeof subject === 'string' ? subject : undefined;
}

function statusLines(cell: ICellModel): { index: number; subject: string }[] {
  if (!isCodeCellModel(cell)) {
    return [];
  }
  return Array.from({ length: cell.outputs.length }).flatMap((_, index) => {
    const subject = subjectOf(cell.outputs.get(index).metadata);
    return subject ? [{ index, subject }] : [];
  });
}

/** In place, since JupyterLab finds the other displays by their index. */
function replace(cell: ICellModel, index: number, data: Record<string, string>): void {
  if (isCodeCellModel(cell)) {
    cell.outputs.set(index, { output_type: 'display_data', data, metadata: {} });
  }
}

export function hasStatusLine(cell: ICellModel): boolean {
  return statusLines(cell).length > 0;
}

export function emptyStatusLines(cell: ICellModel): void {
  statusLines(cell).forEach(({ index }) => replace(cell, index, {}));
}

/** JupyterLab adds no more output from the cell's latest request, but still takes its reply. */
export function stopListening(cell: CodeCell): void {
  if (cell.outputArea.future) {
    cell.outputArea.future.onIOPub = () => undefined;
  }
}

/** Put in place of each status line what will stay true. */
export function markUnfinished(panel: NotebookPanel, event: string): void {
  for (const cell of panel.content.widgets) {
    for (const { index, subject } of statusLines(cell.model)) {
      const sentence = `${subject[0].toUpperCase()}${subject.slice(1)} had not finished when ${event}.`;
      replace(cell.model, index, { 'text/plain': sentence });
      stopListening(cell as CodeCell);
    }
  }
}

/** JupyterLab has no hook for this, and taking the lines out around each save would leave the notebook dirty. */
export function keepOutOfSaves({ context: { model } }: NotebookPanel): void {
  const toJSON = model.toJSON.bind(model);
  model.toJSON = () => {
    const notebook = toJSON() as INotebookContent;
    const cells = notebook.cells.map(cell =>
      isCode(cell) ? { ...cell, outputs: cell.outputs.filter(output => !subjectOf(output.metadata)) } : cell
    );
    return { ...notebook, cells };
  };
}
