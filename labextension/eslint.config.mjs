import js from '@eslint/js';
import ts from 'typescript-eslint';

const asText = 'Names, source and errors come from the user. Build nodes and set textContent.';

export default ts.config({ ignores: ['dist', 'lib'] }, js.configs.recommended, ts.configs.recommended, {
  files: ['src/**/*.ts'],
  languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
  rules: {
    eqeqeq: 'error',
    '@typescript-eslint/no-floating-promises': 'error',
    '@typescript-eslint/no-unused-vars': ['error', { argsIgnorePattern: '^_' }],
    'no-restricted-properties': [
      'error',
      ...['innerHTML', 'outerHTML', 'insertAdjacentHTML'].map(property => ({ property, message: asText }))
    ]
  }
});
